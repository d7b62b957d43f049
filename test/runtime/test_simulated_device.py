"""The simulated device shows a missing event as a wrong order."""

from transroad.runtime.devices.simulated import SimulatedDevice


def orders(with_event):
    found = set()
    for seed in range(20):
        device, log = SimulatedDevice(seed), []
        main, side, event = device.current_stream(), device.stream(), device.event()
        side.submit(lambda log=log: log.append("write"))
        side.record(event)
        if with_event:
            main.wait(event)
        main.submit(lambda log=log: log.append("read"))
        assert log == []
        main.synchronize()
        side.synchronize()
        found.add(tuple(log))
    return found


def test_streams_run_in_any_order():
    assert orders(with_event=False) == {("write", "read"), ("read", "write")}


def test_an_event_orders_them():
    assert orders(with_event=True) == {("write", "read")}
