import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "scripts" / "check_layers.py"


def test_it_names_each_kind_of_fault(tmp_path):
    files = {
        "CMakeLists.txt": "foreach(layer IN ITEMS src/low\n  src/high)",
        "src/high/fine.cc": '#include "low/a.h"\n#include "stretto/api.h"',
        "src/low/deep/wrong.cuh": '#include "high/b.h"',
        "include/stretto/api.h": '#include "low/a.h"',
        "src/stray/c.h": "",
    } | {f"src/low/{i}.cc": "" for i in range(21)}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    done = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True, check=False)
    assert done.returncode == 1
    named = [line.split()[1] for line in done.stdout.splitlines()]
    assert named == ["src/stray", "include/stretto/api.h", "src/low/deep/wrong.cuh", "src/low"]
