import numpy as np
import pytest

from imgclf.config import load_config
from imgclf.data.dataset import Dataset
from imgclf.data.splits.planning import plan_splits
from imgclf.errors import UserError


def create_dataset(labels, cluster_ids=None, groups=None, predefined_splits=None, sequence_ids=None):
    labels = np.asarray(labels)
    sample_count = len(labels)
    if cluster_ids is None:
        cluster_ids = np.arange(sample_count) if groups is None else np.unique(groups, return_inverse=True)[1]
    return Dataset(
        classes=tuple(f"c{label}" for label in range(labels.max() + 1)),
        paths=tuple(f"{index}.png" for index in range(sample_count)),
        labels=labels,
        groups=None if groups is None else np.asarray(groups).astype(str),
        predefined_splits=np.full(sample_count, "") if predefined_splits is None else np.asarray(predefined_splits),
        pixels=np.zeros((sample_count, 1, 1, 1), np.uint8),
        thumbnails=np.zeros((sample_count, 1, 1), np.uint8),
        cluster_ids=np.asarray(cluster_ids),
        sequence_ids=np.full(sample_count, -1) if sequence_ids is None else np.asarray(sequence_ids),
        skipped=(),
        notes=(),
        statistics={},
        fingerprint="",
    )


def create_plan(dataset, **split_settings):
    return plan_splits(dataset, load_config(None, {f"split.{key}": value for key, value in split_settings.items()}))


def list_subsets(partition):
    return partition.train, partition.validation, partition.test


def assert_valid_partition(dataset, partition):
    assert sorted(np.concatenate(list_subsets(partition))) == list(range(len(dataset.labels)))
    assert sum(len(set(dataset.cluster_ids[indices])) for indices in list_subsets(partition)) == len(
        set(dataset.cluster_ids)
    )
    assert set(dataset.labels[partition.train]) == set(dataset.labels)


FACE_LABELS = np.repeat(np.arange(40), 10)


def test_holdout_is_stratified_by_class():
    plan = create_plan(create_dataset(FACE_LABELS), test=0.1, validation=0)
    assert [len(indices) for indices in list_subsets(plan.final)] == [360, 0, 40]
    assert list(FACE_LABELS[plan.final.test]) == list(range(40))
    assert plan.notes == () and plan.folds == ()


def test_folds_are_stratified_and_test_each_sample_once():
    plan = create_plan(create_dataset(FACE_LABELS), folds=10, validation=0)
    assert [list(FACE_LABELS[fold.test]) for fold in plan.folds] == [list(range(40))] * 10
    assert sorted(np.concatenate([fold.test for fold in plan.folds])) == list(range(400))
    assert [len(indices) for indices in list_subsets(plan.final)] == [400, 0, 0]


def test_seed_determines_split():
    first, same_seed, other_seed = (
        create_plan(create_dataset(FACE_LABELS), seed=seed).final.test.tolist() for seed in (1, 1, 2)
    )
    assert first == same_seed != other_seed


def test_validation_fraction_applies_after_test_split():
    cluster_ids = np.arange(400)
    cluster_ids[1:400:4] -= 1
    dataset = create_dataset(np.repeat([0, 1], 200), cluster_ids)
    final_partition = create_plan(dataset, test=0.2, validation=0.2).final
    assert [list(np.bincount(dataset.labels[indices])) for indices in list_subsets(final_partition)] == [
        [128, 128],
        [32, 32],
        [40, 40],
    ]
    assert_valid_partition(dataset, final_partition)


def test_clustered_and_unclustered_samples_have_equal_test_rate():
    cluster_ids = np.arange(400)
    cluster_ids[1:400:4] -= 1
    dataset = create_dataset(np.repeat([0, 1], 200), cluster_ids)
    test_indices = np.concatenate([create_plan(dataset, seed=seed).final.test for seed in range(30)])
    assert np.mean(test_indices % 4 < 2) == pytest.approx(0.5, abs=0.05)


def test_predefined_test_split_is_preserved_and_validation_is_generated():
    dataset = create_dataset([0] * 6 + [1] * 6, predefined_splits=([""] * 5 + ["test"]) * 2)
    final_partition = create_plan(dataset, validation=0.2).final
    assert list(final_partition.test) == [5, 11]
    assert list(dataset.labels[final_partition.validation]) == [0, 1]


def test_folds_include_predefined_validation_but_not_predefined_test():
    dataset = create_dataset([0, 1] * 30, predefined_splits=["train"] * 30 + ["validation"] * 20 + ["test"] * 10)
    plan = create_plan(dataset, folds=5)
    assert sorted(np.concatenate([fold.test for fold in plan.folds])) == list(range(50))
    assert all(np.concatenate(list_subsets(fold)).max() < 50 and len(fold.validation) == 6 for fold in plan.folds)
    assert list(plan.final.train) == list(range(50)) and list(plan.final.test) == list(range(50, 60))


@pytest.mark.parametrize("seed", range(40))
def test_random_groups_never_span_partitions(seed):
    rng = np.random.default_rng(seed)
    class_count, group_count = rng.integers(2, 6), rng.integers(6, 40)
    groups = np.repeat(np.arange(group_count), rng.integers(1, 30, group_count))
    has_random_label = rng.random(len(groups)) < rng.choice([0, 0.5])
    labels = np.where(has_random_label, rng.integers(class_count, size=len(groups)), groups % class_count)
    groups = np.append(groups, group_count + np.arange(class_count))
    dataset = create_dataset(np.append(labels, np.arange(class_count)), groups=groups)
    final_partition = create_plan(dataset, seed=seed).final
    assert_valid_partition(dataset, final_partition)
    assert len(final_partition.test)
    folds = create_plan(dataset, seed=seed, folds=5).folds
    assert len(folds) == 5
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(dataset.labels)))
    for fold in folds:
        assert_valid_partition(dataset, fold)


def test_grouped_fold_balance_is_close_to_scikit_learn():
    from sklearn.model_selection import StratifiedGroupKFold

    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(60), rng.integers(5, 25, 60))
    labels = np.where(rng.random(len(groups)) < 0.3, rng.integers(3, size=len(groups)), groups % 3)

    def compute_count_deviation(test_sets):
        return np.std([np.bincount(labels[test], minlength=3) for test in test_sets], axis=0).mean()

    expected = compute_count_deviation([test for _, test in StratifiedGroupKFold(5).split(labels, labels, groups)])
    actual = compute_count_deviation(
        [fold.test for fold in create_plan(create_dataset(labels, groups=groups), folds=5).folds]
    )
    assert actual < expected + 0.05 * len(labels) / 15


def test_leave_one_group_out_tests_each_group_once():
    dataset = create_dataset([0, 1] * 20, groups=np.repeat(list("abcd"), 10))
    folds = create_plan(dataset, leave_one_group_out=True).folds
    assert [set(dataset.groups[fold.test]) for fold in folds] == [{"a"}, {"b"}, {"c"}, {"d"}]
    assert all(len(fold.validation) == 10 for fold in folds)


def test_clustered_groups_share_fold():
    dataset = create_dataset([0, 1] * 20, cluster_ids=np.repeat([0, 1, 0, 2], 10), groups=np.repeat(list("abcd"), 10))
    plan = create_plan(dataset, leave_one_group_out=True)
    assert [set(dataset.groups[fold.test]) for fold in plan.folds] == [{"a", "c"}, {"b"}, {"d"}]
    assert "4 groups form 3 folds" in plan.notes[0]


@pytest.mark.parametrize("seed", range(5))
def test_long_sequences_are_split_into_contiguous_ranges(seed):
    sequence_ids = np.repeat(np.arange(4), 100)
    dataset = create_dataset(sequence_ids // 2, sequence_ids=sequence_ids)
    plan = create_plan(dataset, seed=seed, validation=0.25)
    fold_tests = [fold.test for fold in create_plan(dataset, seed=seed, folds=5).folds]
    for indices, expected_size in zip([*list_subsets(plan.final), *fold_tests], [60] + [20] * 7, strict=True):
        for sequence_id in range(4):
            block = indices[sequence_ids[indices] == sequence_id]
            assert len(block) == expected_size and np.ptp(block) == len(block) - 1
    assert "contiguous blocks" in plan.notes[-1]


def test_many_short_sequences_are_not_divided():
    sequence_ids = np.repeat(np.arange(40), 15)
    final_partition = create_plan(create_dataset(sequence_ids // 20, sequence_ids=sequence_ids)).final
    assert sum(len(set(sequence_ids[indices])) for indices in list_subsets(final_partition)) == 40
    assert len(final_partition.test) == 120


def test_clustered_frames_share_partition():
    sequence_ids = np.repeat([0, 1], 100)
    cluster_ids = np.arange(200)
    cluster_ids[[110, 150, 190]] = 90, 10, 50
    dataset = create_dataset(sequence_ids, cluster_ids, sequence_ids=sequence_ids)
    for seed in range(5):
        final_partition = create_plan(dataset, seed=seed).final
        assert_valid_partition(dataset, final_partition)
        assert len(final_partition.test) == pytest.approx(40, abs=3)


def test_single_sample_class_remains_in_training_and_is_reported():
    dataset = create_dataset([0] * 20 + [1] * 20 + [2])
    plan = create_plan(dataset)
    assert 40 in plan.final.train
    assert "test set: class c2" in plan.notes[0]
    with pytest.raises(UserError, match="Too few samples for cross-validation: class c2"):
        create_plan(dataset, folds=2)


def test_class_missing_from_predefined_training_split_is_reported():
    dataset = create_dataset([0, 1] * 10 + [2], predefined_splits=["train"] * 20 + ["test"])
    assert "No training image for class c2" in create_plan(dataset).notes[0]


@pytest.mark.parametrize(
    ("dataset", "split_settings", "message"),
    [
        (create_dataset([0] * 9 + [1] * 9, groups=[0] * 9 + [1] * 9), {}, "No image can be held out"),
        (create_dataset([0, 1] * 3), {"folds": 7}, "only 6 independent"),
        (create_dataset([0, 1] * 3), {"leave_one_group_out": True}, "requires groups"),
        (
            create_dataset([0, 1] * 3, groups=["a", "a", "b", "b", "", ""]),
            {"leave_one_group_out": True},
            "4.png has none",
        ),
        (create_dataset([0, 1] * 3, predefined_splits=["test"] * 6), {}, "training split contains 0"),
    ],
)
def test_infeasible_split_raises_user_error(dataset, split_settings, message):
    with pytest.raises(UserError, match=message):
        create_plan(dataset, **split_settings)
