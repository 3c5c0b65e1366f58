"""What an estimate cannot do, and real steps can."""

from minitrain.errors import UsageError

MEASURE = "Add --measure to run a few real steps."


class NeedsValues(UsageError):
    """The step cannot run on fake tensors."""
