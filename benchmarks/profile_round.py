"""Where one round of the MNIST workload spends its time, by operation.

python benchmarks/profile_round.py cnn1 [--local-epochs 5] [--device cuda]
"""

import argparse
from unittest import mock

import torch
from torch.profiler import profile, record_function, schedule

import widefed
from widefed.compiler.kernels import kernel_rules
from widefed.reporter import Reporter


def show_own_cpu_kernels():
    """PyTorch's profiler does not see them. Each is named by the shapes of a client's tensors."""
    from widefed.compiler.cpu.codegen import Kernel
    from widefed.compiler.cpu.recording import RecordedStep

    call, names = Kernel.__call__, {}

    def recorded(kernel, *tensors):
        if kernel not in names:
            names[kernel] = "kernel " + " ".join(str(list(tensor.shape[1:])) for tensor in tensors[:3])
        with record_function(names[kernel]):
            call(kernel, *tensors)

    Kernel.__call__ = recorded
    mock.patch.object(
        RecordedStep, "fused_loop", return_value=None
    ).start()  # A fused loop would show as one call.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--local-epochs", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    settings = vars(parser.parse_args())

    if kernel_rules(torch.device("cpu")):
        show_own_cpu_kernels()

    with profile(schedule=schedule(wait=1, warmup=1, active=1, repeat=1)) as profiler:

        class Stepper(Reporter):
            def progress(self, metrics):
                profiler.step()

        result = widefed.run(
            **settings, data="mnist", clients=100, lr=0.01, rounds=3, eval_every=99, progress=Stepper()
        )
    seconds = result.metrics["train_seconds"].iloc[-1]
    clock = "self_device_time_total" if settings["device"] == "cuda" else "self_cpu_time_total"
    times = {
        event.key: getattr(event, clock) / 1e6
        for event in profiler.key_averages()
        if "ProfilerStep" not in event.key
    }
    print(f"The round took {seconds:.3f} s under the profiler.")
    for name in sorted(times, key=times.get, reverse=True)[:20]:
        print(f"{times[name] / seconds:6.1%}  {name}")


if __name__ == "__main__":
    main()
