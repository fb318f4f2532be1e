from stubd.base.memo import Memo


def hits(memo, keys):
    found = 0
    for key in keys:
        if key in memo:
            found += 1
        elif memo.admits():
            memo.remember(key, None)
    return found


def test_a_memo_with_too_many_keys_still_has_hits():
    memo, keys = Memo(), list(range(2000)) * 20
    assert hits(memo, keys) > len(keys) // 3
    assert len(memo) <= 1024


def test_a_full_memo_takes_up_new_keys_in_the_end():
    memo = Memo()
    hits(memo, range(2000))
    hits(memo, ["new"] * 10_000)
    assert "new" in memo
