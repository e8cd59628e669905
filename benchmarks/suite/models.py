"""A training step of a converted model, and an inference of a frozen one."""

from __future__ import annotations

from importlib.util import find_spec


class Models:
    params = ["resnet18", "mobilenet_v3_large", "unet3d"]  # noqa: RUF012
    param_names = ["model"]  # noqa: RUF012
    number, repeat, rounds, timeout = 1, 5, 1, 600

    def setup(self, name: str) -> None:
        if not find_spec("torchvision"):
            raise NotImplementedError  # asv's way to skip.
        import convdispatch.torch as cdt

        if not hasattr(cdt, "convert"):  # The installed commit is older.
            raise NotImplementedError
        from benchmarks.models import implementations
        from benchmarks.models.networks import NETWORKS

        network = NETWORKS[name]
        model, x = network.make_model(), network.make_input(2)
        self.run_inference = implementations.make_inference(cdt.freeze(model, (x[:1],)), x[:1])
        model, x = implementations.copy_to_layout(model, x, "channels last")
        self.run_step = implementations.make_training_step(cdt.convert(model), x)
        self.run_inference()
        self.run_step()

    def time_training(self, name: str) -> None:
        self.run_step()

    def time_inference(self, name: str) -> None:
        self.run_inference()
