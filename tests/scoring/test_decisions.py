import dataclasses

import numpy as np
import pytest
from sklearn import metrics

from imgclf.errors import UserError
from imgclf.scoring.decisions import select_operating_point, validate_threshold_rule
from imgclf.scoring.operating_point import select_threshold
from imgclf.scoring.subgroups import select_subgroup_columns
from imgclf.settings import parse_threshold_rule
from tests.runs.fake_results import create_dataset, create_plan, create_predictions


@pytest.mark.parametrize("seed", range(3))
def test_thresholds_match_scikit_learn_roc_curve(seed):
    rng = np.random.default_rng(seed)
    is_positive = rng.random(200) < 0.3
    scores = (rng.normal(0.4, 0.15, 200) + 0.2 * is_positive).clip(0, 1).round(2).astype(np.float32)
    false_positive_rates, recalls, _ = metrics.roc_curve(is_positive, scores, drop_intermediate=False)

    def compute_rates(criterion, target):
        is_predicted = scores >= select_threshold(criterion, target, scores, is_positive)
        return is_predicted[is_positive].mean(), (~is_predicted[~is_positive]).mean()

    assert sum(compute_rates("youden", 0)) - 1 == pytest.approx((recalls - false_positive_rates).max())
    for target in (0.9, 1):
        sensitivity, specificity = compute_rates("sensitivity", target)
        assert sensitivity >= target
        assert specificity == pytest.approx(1 - false_positive_rates[recalls >= target].min())
        sensitivity, specificity = compute_rates("specificity", target)
        assert specificity >= target
        assert sensitivity == pytest.approx(recalls[1 - false_positive_rates >= target - 1e-9].max())


@pytest.mark.parametrize("fold_count", [0, 3])
def test_threshold_is_independent_of_scored_rows(fold_count):
    predictions = create_predictions(create_dataset(), create_plan(fold_count=fold_count), logit_margin=1)
    is_scored = predictions.folds == 1 if fold_count else predictions.splits == "test"
    inverted_probabilities = np.where(is_scored[:, None], predictions.probabilities[:, ::-1], predictions.probabilities)
    original_record, modified_record = (
        select_operating_point("sensitivity:0.8", candidate_predictions, "dog")
        for candidate_predictions in (
            predictions,
            dataclasses.replace(predictions, probabilities=inverted_probabilities),
        )
    )
    if fold_count:
        assert original_record["fold_thresholds"][0] == modified_record["fold_thresholds"][0]
        assert original_record["fold_thresholds"][1] != modified_record["fold_thresholds"][1]
    else:
        assert original_record == modified_record


@pytest.mark.parametrize("rule", ["0", "1", "30", "sensitivity", "sensitivity:90", "recall:0.9", "nan"])
def test_invalid_threshold_rule_is_rejected(rule):
    with pytest.raises(UserError, match=r"scoring\.threshold cannot be"):
        parse_threshold_rule(rule)


def test_threshold_rule_requires_two_classes_in_validation_set():
    labels, plan = np.arange(120) % 2, create_plan()
    with pytest.raises(UserError, match="requires 2 classes"):
        validate_threshold_rule("0.3", tuple("abc"), labels, plan)
    labels[plan.final.validation] = 0
    with pytest.raises(UserError, match="must contain both classes"):
        validate_threshold_rule("youden", tuple("ab"), labels, plan)


def test_subgroup_columns_are_detected_or_validated():
    dataset, indices = create_dataset(), np.arange(120)
    columns = {"Site": indices % 3, "diagnosis": dataset.labels, "subtype": indices % 4, "file": indices}
    dataset = dataclasses.replace(dataset, attributes={name: values.astype(str) for name, values in columns.items()})
    assert list(select_subgroup_columns(dataset, ())) == ["Site"]
    assert list(select_subgroup_columns(dataset, ("site", "subtype"))) == ["Site", "subtype"]
    assert select_subgroup_columns(dataset, ("none",)) == {}
    with pytest.raises(UserError, match="Did you mean 'Site'"):
        select_subgroup_columns(dataset, ("Sites",))
    with pytest.raises(UserError, match="has 120 values"):
        select_subgroup_columns(dataset, ("file",))
