import pytest
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer


@pytest.fixture(params=["dequantised", "kept", pytest.param("cuda", marks=pytest.mark.gpu)])
def load(request, monkeypatch):
    """transformers dequantises FP8 where it finds no GPU, and keeps it where it finds one."""
    if request.param != "cuda":

        def decide(self, *args, **kwargs):
            self.quantization_config.dequantize = request.param == "dequantised"

        monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", decide)

    def load(folder, auto=transformers.AutoModelForCausalLM):
        return auto.from_pretrained(folder, device_map=load.device)

    load.device = "cuda" if request.param == "cuda" else "cpu"
    load.dequantises = request.param == "dequantised"
    return load
