import runpy
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parent.parent / "examples" / "own_tensors"


def test_an_engine_with_its_own_tensors_disaggregates_in_under_60_lines(device):
    script = EXAMPLE / "disaggregated.py"
    assert len(script.read_text().splitlines()) < 60
    output = subprocess.check_output([sys.executable, script, str(device)], text=True, timeout=200)

    engine, prompt = runpy.run_path(str(EXAMPLE / "engine.py"))["Engine"](str(device)), range(3, 40)
    expected = engine.generate(prompt, 12, engine.allocate(49))
    assert output == f"received 36 tokens: {expected}\n"
    assert engine.generate(prompt, 12, engine.allocate(49), num_cached=36) != expected
