"""How well each source image's label agrees with those of the images that look like it."""

import torch
from torch import Tensor

from custom.errors import InputError

LOCALITY, RIDGE = 3.0, 3.0
WRONG_SHARES = torch.linspace(0.02, 0.46, 12)
SHARPNESSES = torch.logspace(0, 1.7, 16)
LEAST_TO_CALL_RANDOM = 200


def _standard(features: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(features.double(), dim=0, correction=0)
    return (features - mean) / (deviation + 1e-6)


def left_out_votes(features: Tensor, labels: Tensor) -> Tensor:
    """Kernel ridge regression's score of each class, [N, classes], with each image's own label left out."""
    directions = torch.nn.functional.normalize(_standard(features), dim=1)
    kernel = (LOCALITY * (directions @ directions.T - 1)).exp()
    inverse = torch.linalg.inv(kernel + RIDGE * torch.eye(len(kernel)))
    given = torch.nn.functional.one_hot(labels).double()
    given -= given.mean(dim=0)
    return (given - inverse @ given / inverse.diagonal()[:, None]).float()


def chance_of_right_label(features: Tensor, labels: Tensor) -> Tensor:
    """[N], by Bayes' rule, for the share of wrong labels and the trust in the votes that best explain the labels."""
    labels = labels.unique(return_inverse=True)[1]
    votes, others, given = left_out_votes(features, labels), max(int(labels.max()), 1), (range(len(labels)), labels)
    if _look_random(votes[given] - votes.mean(dim=0)[labels]):
        return torch.zeros(len(labels))
    own = torch.stack([(sharpness * votes).softmax(dim=1)[given] for sharpness in SHARPNESSES])
    wrong_share = WRONG_SHARES[:, None, None]
    right, wrong = ((1 - wrong_share) * own).flatten(0, 1), (wrong_share / others * (1 - own)).flatten(0, 1)
    best = (right + wrong).log().sum(dim=1).argmax()
    return right[best] / (right[best] + wrong[best])


def _look_random(support: Tensor) -> bool:
    """Each pair of images adds to both one's and the other's `support`, which doubles the variance of the sum."""
    standard_errors = support.sum() / (2 * support.square().sum()).sqrt()
    return len(support) >= LEAST_TO_CALL_RANDOM and not standard_errors > 2


def cleanlab_verdict(features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """cleanlab's usual recipe, on cross-validated logistic regression: which labels it keeps, and their quality."""
    try:
        from cleanlab.filter import find_label_issues
        from cleanlab.rank import get_label_quality_scores
    except ImportError:
        raise InputError("This method needs cleanlab. Run: pip install cleanlab") from None
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV, KFold, cross_val_predict

    given, folds = (
        labels.unique(return_inverse=True)[1].numpy(),
        KFold(min(5, len(labels)), shuffle=True, random_state=0),
    )
    model = GridSearchCV(
        LogisticRegression(max_iter=300), {"alpha": [1000, 333, 100, 10]}, cv=3, scoring="neg_log_loss"
    )
    chances = cross_val_predict(model, _standard(features).numpy(), given, cv=folds, method="predict_proba")
    kept = ~find_label_issues(given, chances, n_jobs=1)
    return torch.from_numpy(kept), torch.from_numpy(get_label_quality_scores(given, chances))
