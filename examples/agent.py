"""A Pydantic AI agent that plays a guessing game through a tool, against `kvferry serve`.

pip install 'pydantic-ai-slim[openai]'
kvferry serve HuggingFaceTB/SmolLM2-135M-Instruct &
python examples/agent.py http://127.0.0.1:8000
"""

import sys
from typing import Annotated

from openai import AsyncOpenAI
from pydantic import Field
from pydantic_ai import Agent, ModelResponse, RunContext
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIChatModelSettings
from pydantic_ai.providers.openai import OpenAIProvider

SECRET, NUM_GUESSES = 7, 4


def guess(number: Annotated[int, Field(ge=1, le=9)]) -> str:
    """Find out how a number compares with the secret one."""
    return "right" if number == SECRET else "too low" if number < SECRET else "too high"


def settings(context: RunContext) -> OpenAIChatModelSettings:
    """A model as small as SmolLM2 calls a tool only if it has to."""
    choice = "required" if context.run_step <= NUM_GUESSES else "none"
    return {"tool_choice": choice, "parallel_tool_calls": False, "max_tokens": 64, "seed": 0}


def main(url: str) -> None:
    client = AsyncOpenAI(base_url=url + "/v1", api_key="unused")
    # With no name, a server answers with the model that it has.
    model = OpenAIChatModel("", provider=OpenAIProvider(openai_client=client))
    agent = Agent(model, tools=[guess], model_settings=settings)
    result = agent.run_sync("Guess my secret number, which is from 1 to 9.")
    for turn in result.all_messages():
        if isinstance(turn, ModelResponse):
            said = [f"{call.tool_name}({call.args})" for call in turn.tool_calls] or [turn.text]
            usage = turn.usage
            print(f"{usage.cache_read_tokens} of {usage.input_tokens} tokens cached: {said[0]!r}")


if __name__ == "__main__":
    main(sys.argv[1])
