"""A spy for tests that check which method ran, or how often."""


def record_calls(monkeypatch, owner, name, summarize=lambda arguments, result: arguments):
    """Patch a function to append `summarize(arguments, result)` to the returned list."""
    calls, function = [], getattr(owner, name)

    def call_and_record(*arguments):
        result = function(*arguments)
        calls.append(summarize(arguments, result))
        return result

    monkeypatch.setattr(owner, name, call_and_record)
    return calls
