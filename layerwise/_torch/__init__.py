"""Every private torch name that layerwise uses, so that a torch upgrade is checked in one place."""

from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from layerwise._torch.autograd import *
from layerwise._torch.compiler import *
from layerwise._torch.dispatch import *
from layerwise._torch.distributed import *
from layerwise._torch.fakes import *
from layerwise._torch.kernels import *
from layerwise._torch.memory import *
from layerwise._torch.modules import *
from layerwise._torch.symbols import *
from layerwise._torch.tuning import *
