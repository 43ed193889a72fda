"""FedAvg in pfl-research, in one process or as one of torchrun's."""

import numpy as np
import torch
import torch.distributed as dist
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn import functional as F
from workload import DEVICE, JOB, PER_ROUND, PLAN, Stopwatch, accuracy, data, local_trainer

np.random.seed(0)
trainer = local_trainer()
net = trainer.model
net.loss = lambda x, y: F.cross_entropy(net(x), y)
# pfl scores clients in its first round whatever the settings. The test set is scored below instead.
net.metrics = lambda x, y: {"examples": Weighted(len(y), 1)}
stopwatch = Stopwatch()


def make_dataset(client):
    first, end = data().offsets[client : client + 2].tolist()
    rows = first + torch.randperm(end - first, device=DEVICE)
    inputs, targets = (each.index_select(0, rows) for each in data().train)
    return Dataset((trainer.laid_out(inputs), targets), user_id=str(client))


class Score(TrainingProcessCallback):
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        stopwatch.end_round()
        if JOB.test_rows and dist.is_initialized():
            share = torch.tensor(accuracy(dist.get_rank(), dist.get_world_size()), device=DEVICE)
            dist.all_reduce(share)
            stopwatch.accuracies = [share.item()]
        elif JOB.test_rows:
            stopwatch.accuracies = [accuracy()]
        stopwatch.start_round()
        return False, Metrics()


model = PyTorchModel(net, lambda _, lr: trainer.optimizer(lr), torch.optim.SGD(net.parameters(), 1.0))
clients = FederatedDataset(make_dataset, get_user_sampler("minimize_reuse", list(range(JOB.clients))))
stopwatch.start_round()
FederatedAveraging().run(
    algorithm_params=NNAlgorithmParams(PLAN.rounds, PLAN.rounds + 1, PER_ROUND, None),
    backend=SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
    model=model,
    model_train_params=NNTrainHyperParams(
        local_num_epochs=JOB.config.epochs,
        local_learning_rate=JOB.config.lr,
        local_batch_size=JOB.config.batch_size,
    ),
    model_eval_params=NNEvalHyperParams(local_batch_size=None),
    callbacks=[Score()],
    send_metrics_to_platform=False,
)
if not dist.is_initialized() or dist.get_rank() == 0:
    stopwatch.save()
