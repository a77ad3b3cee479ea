"""Checks and times bnorm on a GPU, from a checkout, with no installation and no network.

    python -m benchmarks.gpu.check [PART ...]

Every part ends within ten minutes and leaves its log and its results. `summary.md` beside them
covers all the parts that have run so far, so they may run one at a time and in any order.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import ROOT
from benchmarks.gpu import needs

# A part is interrupted after the first, and killed if it takes the second to write its results.
PART_SECONDS = 540
GRACE_SECONDS = 30
# Each worker takes its own CUDA context, and compiling is what they mostly do.
MOST_WORKERS = 12

_EXACT = "tests/contract/test_exact.py"
_PYTORCH = [f"tests/torch/test_{name}.py" for name in ("gpu", "gates", "life", "synchronized")]
_TESTS = {
    "torch": ["-m", "triton", *_PYTORCH, "tests/graph", "tests/test_docs.py"],
    "exact": ["-m", "triton", _EXACT],
    "contract": ["-m", "triton", "tests/contract", f"--ignore={_EXACT}"],
    "gl": ["-k", "gl", "tests/backends/gl", "tests/contract"],
}
PARTS = (*_TESTS, "layers", "models", "shaders")
# The packages that only these parts need.
_ONLY_FOR = {"torchvision": {"models"}, "moderngl": {"gl", "shaders"}}
_DESCRIBE = """
import torch, triton
from bnorm.torch.dispatch import devices
if not {rehearse}:
    if not torch.cuda.is_available():
        raise SystemExit("PyTorch finds no GPU; --rehearse runs without one")
    if why := devices.obstacle(torch.device("cuda", 0), "triton"):
        raise SystemExit(why)
device = "a rehearsal in Triton's interpreter" if {rehearse} else torch.cuda.get_device_name(0)
print(f"{{device}}, torch {{torch.__version__}}, Triton {{triton.__version__}}")
"""


def _command(part: str, results: Path, rehearse: bool, workers: int) -> list[str]:
    stem, rehearsal = results / part, ["--rehearse"] * rehearse
    if part == "layers":
        return ["bnorm", "bench", "--gpu", *rehearsal, f"--json={stem}.json"]
    if part not in _TESTS:
        return [f"benchmarks.gpu.{part}", f"{stem}.json", *rehearsal]
    in_parallel = ["-n", str(workers), "--dist", "worksteal"]
    return ["pytest", "-q", *in_parallel, f"--junitxml={stem}.xml", *_TESTS[part]]


def run_within(command: list[str], seconds: float | None, log: Path, env: dict[str, str]) -> str:
    """Runs a command with all that it starts, and says how it ended."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True
        )
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGINT)
            try:
                process.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu.check",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all"
    )
    parser.add_argument("--results", type=Path, default=Path("gpu-results"), metavar="FOLDER")
    parser.add_argument(
        "--workers", type=int, default=min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="without a GPU or a time limit; times mean nothing"
    )
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    parts = arguments.parts or PARTS
    unneeded = [name for name, users in _ONLY_FOR.items() if users.isdisjoint(parts)]
    if missing := [*needs.unmet(unneeded + ["torchvision"] * arguments.rehearse)]:
        parser.error(f"{sys.executable} lacks {', '.join(missing)}")
    if arguments.results.is_file():
        parser.error(f"--results takes a folder, but {arguments.results} is a file")

    sys.path.insert(0, str(ROOT / "src"))
    from benchmarks.gpu import summary

    env = {name: value for name, value in os.environ.items() if name != "BNORM_TESTS_EXECUTOR"}
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [sys.path[0], env.get("PYTHONPATH")]))
    env |= {"PYTHONUNBUFFERED": "1", "TRITON_INTERPRET": str(int(arguments.rehearse))}
    describe = [sys.executable, "-c", _DESCRIBE.format(rehearse=arguments.rehearse)]
    found = subprocess.run(describe, env=env, stdout=subprocess.PIPE, text=True)
    if found.returncode:
        return found.returncode

    results, outcomes = arguments.results.resolve(), []
    results.mkdir(parents=True, exist_ok=True)
    for part in parts:
        for ending in (".status.json", ".json", ".xml"):
            (results / f"{part}{ending}").unlink(missing_ok=True)
        log, start = results / f"{part}.log", time.monotonic()
        print(f"{part}: running, with its output in {log}", flush=True)
        command = _command(part, results, arguments.rehearse, arguments.workers)
        limit = None if arguments.rehearse else PART_SECONDS
        outcomes.append(run_within([sys.executable, "-m", *command], limit, log, env))
        status = summary.Status(
            outcomes[-1], time.monotonic() - start, found.stdout.strip(), arguments.rehearse
        )
        (results / f"{part}.status.json").write_text(json.dumps(status._asdict()), encoding="utf-8")
        (results / "summary.md").write_text(summary.as_markdown(results, PARTS), encoding="utf-8")
        print(f"{part}: {outcomes[-1]}", flush=True)
    print(f"\n{summary.as_markdown(results, PARTS)}")
    return int(set(outcomes) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
