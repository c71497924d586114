"""Whether what was compiled can run on this machine."""

from kpad.errors import Error
from kpad.targets.host import CpuNeeds, why_not_here


def check_host(needs: CpuNeeds) -> None:
    if obstacle := why_not_here(needs):
        raise Error(f"it was built for {obstacle}; compile the model again on this machine")
