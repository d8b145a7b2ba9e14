"""How a tool call is written when kvferry, and not the model, chooses the layout.

It is the layout of Hermes and Qwen, which most other models have also seen. JSON strings hold no
raw line break, so no argument can be mistaken for the start or the end of a call.
"""

OPEN, CLOSE = "<tool_call>", "</tool_call>"
BEFORE_NAME = '\n{"name": "'
AFTER_NAME = '", "arguments": '
AFTER_ARGUMENTS = "}\n"


def write_call(name: str, arguments: str) -> str:
    return OPEN + BEFORE_NAME + name + AFTER_NAME + arguments + AFTER_ARGUMENTS + CLOSE
