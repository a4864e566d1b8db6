import re
import sys

import pytest
from support import PROJECT, run
from support.trained_model import tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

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


@pytest.mark.slow
def test_two_ranks_match_the_unsharded_mlp():
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
    output = run_on("cpu", *launcher, "--nproc-per-node", "2", EXAMPLES / "tensor_parallel.py")
    assert float(output.split()[-1]) < 1e-5


@pytest.mark.slow
def test_finetune(device, tmp_path):
    words = Tokenizer(models.WordLevel({str(number): number for number in range(96)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    tiny_model().save_pretrained(tmp_path)
    (text := tmp_path / "text").write_text(" ".join(str(n * n % 96) for n in range(500)))
    options = "--model", tmp_path, "--steps", 5, "--length", 32, "--plot", tmp_path / "plot.svg"
    output = run_on(device, EXAMPLES / "finetune.py", text, *options)
    assert abs(float(output.split()[-1]) - 1) < 0.01
    assert "FP8" in (tmp_path / "plot.svg").read_text()
