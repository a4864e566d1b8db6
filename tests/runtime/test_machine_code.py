"""Rules of kernels/NOTES.md that a harmless-looking edit can break, read from the SASS."""

import re

import pytest
from support import cli
from support.tools import skip_without

pytestmark = pytest.mark.slow
PARAMS, LINE_BYTES = 0x240, 64  # in the constant bank


@pytest.fixture(scope="module", params=["m64n64-w1-s13-overlap", "m8n128-w2-s12-k2-swap-overlap"])
def sass(request):
    skip_without("nvdisasm")
    return cli("inspect", "--kernel", request.param, "--sass").stdout


def test_the_loops_that_request_operands_do_not_diverge(sass):
    """Weights are read once, behind early loads, or often. The loop of irregular tiles may."""
    loops = re.findall(r"(?=(\.L_x_\d+):\n((?:.*\n){1,60}?).*BRA `\(\1\))", sass)
    # The outer loops wait for the preceding kernel.
    requesting = [body for _, body in loops if body.count("UTMALDG") == 2 and "ACQBULK" not in body]
    assert sum("BSSY" not in body for body in requesting) == 3


def test_the_barriers_are_ready_after_one_line_of_the_arguments(sass):
    start = sass.index("SYNCS.EXCH")
    end = re.compile("BAR.SYNC|UCGABAR_ARV").search(sass, start).start()
    read = [int(at, 16) for at in re.findall(r"c\[0x0\]\[(0x\w+)\]", sass[start:end])]
    assert end > sass.rindex("SYNCS.EXCH") and max(read, default=0) < PARAMS + LINE_BYTES


def test_no_branch_reads_a_jump_table(sass):
    assert "BRA" in sass and "BRX" not in sass
