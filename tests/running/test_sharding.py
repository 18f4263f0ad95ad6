import pytest

from robust_sb.running.sharding import Shard


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
@pytest.mark.parametrize("count", [1, 2, 3, 7])
def test_shards_are_even_for_training_and_exact_for_evaluation(count, world_size):
    batches = [[index] for index in range(count)]
    for even in (False, True):
        shards = [Shard(batches, even, rank, world_size) for rank in range(world_size)]
        assert [len(shard) for shard in shards] == [len(list(shard)) for shard in shards]
        if even:
            assert {len(shard) for shard in shards} == {-(-count // world_size)}
            assert [batch for step in zip(*shards, strict=True) for batch in step][
                :count
            ] == batches
        else:
            assert [list(s) for s in shards] == [batches[r::world_size] for r in range(world_size)]
