from stubd.repository.eviction import Resident, to_unload


def test_a_model_goes_once_it_has_been_idle_long_enough_unless_it_must_stay():
    residents = {"old": Resident(0, 1, False), "new": Resident(1, 1, False)}
    residents["held"] = Resident(0, 1, True)
    assert list(to_unload(residents, 9.9, 10, 0)) == []
    assert list(to_unload(residents, 10, 10, 0)) == ["old"]
    assert list(to_unload(residents, 1000, 0, 0)) == []


def test_the_least_recently_used_go_until_the_rest_fit():
    times = {"c": 3, "a": 1, "d": 4, "b": 2}
    residents = {name: Resident(time, 100, False) for name, time in times.items()}
    assert list(to_unload(residents, 5, 0, 400)) == []
    assert list(to_unload(residents, 5, 0, 250)) == ["a", "b"]
    assert list(to_unload(residents | {"a": Resident(1, 100, True)}, 5, 0, 250)) == ["b", "c"]


def test_the_model_that_was_used_last_stays_though_it_alone_is_over_the_budget():
    residents = {"small": Resident(1, 1, False), "huge": Resident(2, 999, False)}
    assert list(to_unload(residents, 3, 0, 100)) == ["small"]
