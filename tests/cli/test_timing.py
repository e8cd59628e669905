from convdispatch.cli import timing


def test_calls_alternate_and_only_slow_baselines_are_pruned(monkeypatch):
    monkeypatch.setattr(timing, "wait_for_idle_threads", lambda: None)
    seconds = {"ours": 100.0, "fast": 1.0, "slower": 3.0, "slowest": 9.0}
    order = []

    def clock(call):
        order.append(call())
        return seconds[order[-1]]

    calls = {name: name.lower for name in seconds}
    best = timing.time_interleaved(
        calls, baselines=["fast", "slower", "slowest"], rounds=3, clock=clock
    )
    assert best == seconds
    assert order == [*seconds, "ours", "fast", "slower", "ours", "fast"]
