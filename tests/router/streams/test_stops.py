from baton_router.streams.stops import StraddleWatch


def test_only_a_stop_string_that_spans_the_cut_is_found():
    watch = StraddleWatch(["\nUser:", "end"], "Yes.\nU")
    assert [watch.completes_stop(text) for text in ("se", "r: hi")] == [False, True]
    watch = StraddleWatch(["\nUser:", "end"], "Yes.\nU")
    assert [watch.completes_stop(text) for text in ("p", "ser:", "end")] == [False, False, False]
