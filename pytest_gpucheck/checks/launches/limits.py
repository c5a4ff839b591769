"""What the scan refuses to read. The manual states these figures."""

MAX_NESTING = 200  # Of brackets, statements and #if groups.
MAX_MACRO_DEPTH = 32
MAX_CALL_DEPTH = 32
MAX_MACRO_ALTERNATIVES = 32
MAX_EXPANDED_TOKENS = 100_000  # That macros add to one function.
MAX_SEARCH_STEPS = 2_000_000  # For all the launches of one function.


class Unreadable(Exception):
    """A file or function cannot be judged. The message completes "... was skipped: "."""


TOO_DEEP = f"it nests deeper than the limit of {MAX_NESTING} levels"
TOO_MANY_CALLS = f"its calls nest deeper than the limit of {MAX_CALL_DEPTH} levels"
