import re
import sys

from support import PROJECT, run

EXAMPLES = PROJECT / "examples"


def run_on(device, *arguments):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return run(sys.executable, *arguments, **hidden).stdout


def test_quickstart(device):
    output = run_on(device, EXAMPLES / "quickstart.py")
    assert float(re.search(r"error: +(\S+)", output)[1]) < 2e-3
    assert ("CPU reference" if device == "cpu" else "embedded") in output


def test_moe_layer(device):
    assert f"on {device}: 0.0" in run_on(device, EXAMPLES / "moe_layer.py")


def test_the_readmes_python(device):
    blocks = re.findall(r"```python\n(.*?)```", (PROJECT / "README.md").read_text(), re.S)
    assert "converted 2 layers" in run_on(device, "-c", "\n".join(blocks))


def test_two_ranks_match_the_unsharded_mlp():
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    output = run_on("cpu", *launcher, "--nproc-per-node", "2", EXAMPLES / "tensor_parallel.py")
    assert float(output.split()[-1]) < 1e-5
