import pytest

from appliance.network import qr
from appliance.protocol.pairing import PairingLink
from tests.support.qr import scan

SERVICE = "svc_01MBAZ82TPCBWJ76AA37BWZDB9"
LINK = str(PairingLink("https://192.168.100.100:17833", "7K3FM-Q9XWD", SERVICE, "0f" * 32))


def test_the_code_fits_a_narrow_terminal_and_has_nothing_that_a_journal_strips():
    for line in qr.render(LINK).splitlines():
        assert line == line.strip()
        assert line.isprintable()
        assert 0 < len(line) <= 80


@pytest.mark.slow
@pytest.mark.parametrize("dark_terminal", [True, False])
@pytest.mark.parametrize("prefix", ["", "Jan 02 10:00:00 attic lmsp[812]: "])
def test_the_code_scans_on_either_background(dark_terminal, prefix):
    log = "\n".join(prefix + line for line in qr.render(LINK).splitlines())
    assert scan(log, dark_terminal=dark_terminal) == [LINK]
