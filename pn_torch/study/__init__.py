"""Ask and tell, stopping, the journal, and the loop that every one-call function runs."""

from pn_torch.study.journal import JournalError
from pn_torch.study.simulator import IntegrandError
from pn_torch.study.study import Study, Trial

__all__ = ["IntegrandError", "JournalError", "Study", "Trial"]
