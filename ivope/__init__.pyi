from .api import evaluate as evaluate
from .api import prepare as prepare
from .api import to_iv as to_iv
from .bench.grid.benchmark import benchmark as benchmark
from .callback import EvaluateOnLog as EvaluateOnLog
from .errors import InputError as InputError
from .io.logs import load as load
from .io.policies import load_policy as load_policy
from .io.recorder import RecordTransitions as RecordTransitions
from .io.regression_files import regress_files as regress_files
from .io.shards import save_shard as save_shard
from .iv import AGMM as AGMM
from .iv import DFIV as DFIV
from .iv import KIV as KIV
from .iv import LBFGS as LBFGS
from .iv import DeepGMM as DeepGMM
from .iv import DeepIV as DeepIV
from .iv import LeastSquares as LeastSquares
from .iv import Pairwise as Pairwise
from .iv import Rowwise as Rowwise
from .iv import TwoSLS as TwoSLS
from .ope.data.transitions import Transitions as Transitions
from .ope.evaluators.auto import Auto as Auto
from .ope.evaluators.fqe import FQE as FQE
from .ope.evaluators.model import Model as Model
from .ope.evaluators.tabular import Tabular as Tabular
from .ope.result import Result as Result
from .ope.study import Evaluator as Evaluator
from .regression.nonlinear.deep_pairwise import DeepPairwise as DeepPairwise
from .regression.regress import RegressionWarning as RegressionWarning
from .regression.regress import regress as regress
from .regression.regressor import IVRegressor as IVRegressor
from .regression.result import Regression as Regression
from .selection import select as select

__version__: str
GYMNASIUM_IDS: dict[str, str]
