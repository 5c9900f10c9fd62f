"""The publications that methods.md cites."""

import re

# Each key is the term in the text after which the reference number is inserted.
REFERENCES = {
    "DINOv2-small": "Oquab M, Darcet T, Moutakanni T, et al. DINOv2: Learning robust visual features without "
    "supervision. Transactions on Machine Learning Research, 2024. arXiv:2304.07193.",
    "ResNet-(18|50)": "He K, Zhang X, Ren S, Sun J. Deep residual learning for image recognition. IEEE Conference on "
    "Computer Vision and Pattern Recognition, 2016: 770–778.",
    r"\.a1_in1k": "Wightman R, Touvron H, Jégou H. ResNet strikes back: An improved training procedure in timm. "
    "arXiv:2110.00476, 2021.",
    "ridge regression": "Hoerl AE, Kennard RW. Ridge regression: Biased estimation for nonorthogonal problems. "
    "Technometrics, 1970; 12(1): 55–67.",
    "Adam": "Kingma DP, Ba J. Adam: A method for stochastic optimization. International Conference on Learning "
    "Representations, 2015. arXiv:1412.6980.",
    "AdamW": "Loshchilov I, Hutter F. Decoupled weight decay regularization. International Conference on Learning "
    "Representations, 2019. arXiv:1711.05101.",
    "(?<!no )temperature scaling": "Guo C, Pleiss G, Sun Y, Weinberger KQ. On calibration of modern neural networks. "
    "International Conference on Machine Learning, 2017; PMLR 70: 1321–1330.",
    "Youden’s index": "Youden WJ. Index for rating diagnostic tests. Cancer, 1950; 3(1): 32–35.",
    "Clopper–Pearson method": "Clopper CJ, Pearson ES. The use of confidence or fiducial limits illustrated in the "
    "case of the binomial. Biometrika, 1934; 26(4): 404–413.",
    "effective sample size": "Korn EL, Graubard BI. Confidence intervals for proportions with small expected number of "
    "positive counts estimated from survey data. Survey Methodology, 1998; 24(2): 193–201.",
    "DeLong’s variance": "DeLong ER, DeLong DM, Clarke-Pearson DL. Comparing the areas under two or more correlated "
    "receiver operating characteristic curves: A nonparametric approach. Biometrics, 1988; 44(3): 837–845.",
    "placement values summed by cluster": "Obuchowski NA. Nonparametric analysis of clustered ROC curve data. "
    "Biometrics, 1997; 53(2): 567–578.",
    "JAX": "Bradbury J, Frostig R, Hawkins P, et al. JAX: Composable transformations of Python+NumPy programs. 2018. "
    "https://github.com/jax-ml/jax.",
}
# Quoted text is from the user's data, and is matched first so that it gets no citation.
_TERM_PATTERN = re.compile(
    rf"“[^”]*”|(?:{'|'.join(f'(?P<term{index}>{term})' for index, term in enumerate(REFERENCES))})\b"
)


def insert_citations(text: str) -> tuple[str, list[str]]:
    """Returns `text` with a reference number after the first occurrence of each term, and the references in order."""
    references: list[str] = []

    def cite_term(match: re.Match[str]) -> str:
        reference = match.lastgroup and list(REFERENCES.values())[int(match.lastgroup.removeprefix("term"))]
        if not reference or reference in references:
            return match[0]
        references.append(reference)
        return f"{match[0]} [{len(references)}]"

    return _TERM_PATTERN.sub(cite_term, text), references
