"""The profiler under Lightning's Trainer. Run: python examples/with_lightning.py"""

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from minitrain.profiler import MemProfiler


class ProfileMemory(lightning.Callback):
    def __init__(self, **options):
        self.options, self.profiler = options, None

    def on_fit_start(self, trainer, module):  # by now the module is on its device
        self.profiler = MemProfiler(module, **self.options)
        self.profiler.enable()

    def on_train_batch_end(self, *args, **kwargs):
        if self.profiler is not None:  # validate() may run before any fit
            self.profiler.step()

    on_validation_batch_end = on_train_batch_end

    def on_fit_end(self, trainer, module):
        self.profiler.disable()

    def on_exception(self, trainer, module, error):
        if self.profiler is not None:
            self.profiler.disable(error)


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10))

    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("test_loss", nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def loader(batches):
    inputs = torch.randn(batches * 64, 32)
    return DataLoader(TensorDataset(inputs, inputs[:, :10].argmax(1)), batch_size=64)


if __name__ == "__main__":
    callback = ProfileMemory(log_dir="runs/with_lightning")
    trainer = lightning.Trainer(
        max_epochs=2, devices=1, callbacks=[callback], logger=False, enable_checkpointing=False
    )
    trainer.fit(Classifier(), loader(10), loader(4))
    callback.profiler.show()
