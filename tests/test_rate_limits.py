"""Token buckets and exponential backoff."""

from ibweave.util.backoff import compute_backoff
from ibweave.util.token_bucket import TokenBuckets


def test_bucket_refills_up_to_capacity_and_keys_are_independent():
    buckets = TokenBuckets(capacity=2, rate_per_s=1)
    assert [buckets.try_consume_tokens("first", 1, now=0) for _ in range(3)] == [True, True, False]
    assert buckets.get_tokens("second", now=0) == 2
    assert [buckets.get_tokens("first", now) for now in (1, 100)] == [1, 2]


def test_incurred_cost_makes_the_token_count_negative():
    buckets = TokenBuckets(capacity=2, rate_per_s=1)
    buckets.consume_tokens("port", 5, now=0)
    assert [buckets.get_tokens("port", now) for now in (0, 3)] == [-3, 0]


def test_backoff_doubles_up_to_the_maximum():
    assert [compute_backoff(previous_s, 1, 5) for previous_s in (0, 1, 2, 4, 5)] == [1, 2, 4, 5, 5]
