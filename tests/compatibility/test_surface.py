import subprocess
import sys
from pathlib import Path

import pytest

from tests.compatibility.surface import surface


def test_public_names_flags_and_routes_are_those_promised():
    """A line may be added, or gain an optional parameter at its end. None may go or change."""
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_the_reference_is_current_and_describes_every_public_name():
    # The import needs griffe, which a machine that only runs the GPU tests may lack.
    from tests.compatibility.reference import MISSING, PAGE, reference

    page = reference()
    assert MISSING not in page
    assert PAGE.read_text() == page, "run `make reference`"


@pytest.mark.parametrize(
    ("program", "unwanted"),
    [
        ("from kvferry.cli import main; sys.argv[1:] = ['--help']; main()", "torch"),
        ("from kvferry.cli import main; sys.argv[1:] = ['serve', '--help']; main()", "torch"),
        ("import kvferry.cache", "torch numba"),
        ("import kvferry.handoff, kvferry.integrations.vllm", "torch vllm nixl_cu13"),
    ],
)
def test_light_uses_import_nothing_heavy(program, unwanted):
    report = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    command = [sys.executable, "-c", f"{report}; {program}"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    assert "kvferry" in imported
    assert not set(unwanted.split()) & set(imported)
