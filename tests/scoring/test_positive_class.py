import pytest

from imgclf.scoring.positive_class import resolve_positive_class


@pytest.mark.parametrize(
    ("negative", "positive"),
    [
        ("0", "1"),
        ("-1", "1"),
        ("0.0", "1.0"),
        ("class0", "class1"),
        ("False", "True"),
        ("N", "Y"),
        ("no", "yes"),
        ("benign", "malignant"),
        ("benign tumor", "malignant tumor"),
        ("NORMAL", "PNEUMONIA"),
        ("normal", "not_normal"),
        ("healthy", "unhealthy"),
        ("ok_front", "def_front"),
        ("non-COVID", "COVID"),
        ("NonDemented", "Demented"),
        ("nofire", "fire"),
        ("notumor", "glioma"),
        ("Uninfected", "Parasitized"),
        ("without_mask", "with_mask"),
        ("defect-free", "defect"),
        ("1_normal", "0_glaucoma"),
    ],
)
def test_positive_class_is_inferred_in_either_order(negative, positive):
    assert resolve_positive_class((negative, positive), "") == positive
    assert resolve_positive_class((positive, negative), "") == positive


@pytest.mark.parametrize("classes", [("cat", "dog"), ("north", "south"), ("nose", "ear"), ("0", "1", "2"), ("3", "8")])
def test_unmarked_classes_default_to_first_class(classes):
    assert resolve_positive_class(classes, "") == classes[0]


def test_single_marked_class_is_positive_in_multiclass_task():
    assert resolve_positive_class(("benign", "malignant", "normal"), "") == "malignant"


def test_setting_overrides_inference():
    assert resolve_positive_class(("benign", "malignant"), "benign") == "benign"
