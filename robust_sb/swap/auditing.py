"""The drop-ins' only way into ``audit/``, which loads at the first call that needs it."""

from robust_sb.compat.lazy import lazy

__getattr__ = lazy(
    __name__,
    {
        "audit.arguments": "Arguments",
        "audit.foreign": "call_foreign",
        "audit.pretrained": "call_pretrained generate",
        "audit.rows": "ByRow",
        "audit.short": "at_any_length",
        "audit.verdict": "Rung record_of",
    },
)
