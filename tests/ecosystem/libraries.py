"""Each library as its own manual uses it. A setup takes the number of workers, and returns a model and its loaders."""

import os
from functools import partial

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    LITDATA_DISABLE_VERSION_CHECK="1",
    NO_ALBUMENTATIONS_UPDATE="1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)

import albumentations
import chemprop
import cv2
import datasets
import lightning.pytorch as pl
import litdata
import numpy as np
import pandas as pd
import pytorch_forecasting as forecasting
import tokenizers
import torch
import transformers
import webdataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader, Dataset
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

cv2.setNumThreads(0)

SAMPLES, BATCH = 48, 4
IMAGES = np.random.default_rng(0).integers(0, 256, (SAMPLES, 8, 8, 3), dtype=np.uint8)
WORDS = ["[PAD]", "[MASK]", "[UNK]", *"abcdefghijklmnop"]


def write_data():
    cache = Cache("litdata", chunk_size=6)
    with webdataset.ShardWriter("shard-%d.tar", maxcount=12, verbose=0) as shards:
        for index, image in enumerate(IMAGES):
            cache[index] = torch.tensor(image)
            shards.write({"__key__": str(index), "npy": image})
    cache.done()
    cache.merge()


class ImageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(192, 1))

    def training_step(self, batch):
        images = batch[0] if isinstance(batch, list | tuple) else batch
        return (self.net(images.flatten(1) / 255) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Images(Dataset):
    def __init__(self, transform=None):
        self.transform = transform

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        image = self.transform(image=IMAGES[index])["image"] if self.transform else IMAGES[index]
        return torch.tensor(image.copy())


class LanguageModel(pl.LightningModule):
    def __init__(self, stream=None):
        super().__init__()
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=16, **sizes)
        self.bert, self.stream = transformers.BertForMaskedLM(config), stream

    def on_train_epoch_start(self):
        if self.stream is not None:
            self.stream.set_epoch(self.current_epoch)

    def training_step(self, batch):
        return self.bert(**batch).loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 5, 40)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def texts_and_collator():
    vocabulary = tokenizers.models.WordLevel({word: number for number, word in enumerate(WORDS)}, "[UNK]")
    backend = tokenizers.Tokenizer(vocabulary)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", mask_token="[MASK]")
    chooser = np.random.default_rng(0)
    texts = [" ".join(chooser.choice(WORDS[3:], chooser.integers(8, 16))) for _ in range(SAMPLES)]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=1)
    return datasets.Dataset.from_dict(dict(tokenizer(texts))), collator


def hugging_face(workers):
    texts, collator = texts_and_collator()
    return LanguageModel(), DataLoader(texts, BATCH, shuffle=True, collate_fn=collator, num_workers=workers)


def hugging_face_stream(workers, loader=DataLoader, buffer=16, sets_epoch=True):
    texts, collator = texts_and_collator()
    stream = texts.to_iterable_dataset(num_shards=24)
    stream = stream.shuffle(seed=3, buffer_size=buffer) if buffer else stream
    model = LanguageModel(stream if sets_epoch else None)
    return model, loader(stream, BATCH, collate_fn=collator, num_workers=workers)


def lit_data(workers):
    stream = litdata.StreamingDataset("../litdata", shuffle=True)
    return ImageModel(), litdata.StreamingDataLoader(stream, batch_size=BATCH, num_workers=workers)


def web_dataset(workers, is_seeded=True):
    shards = webdataset.WebDataset("../shard-{0..3}.tar", shardshuffle=4, detshuffle=True, seed=0)
    shuffled = shards.compose(webdataset.detshuffle(8, seed=0)) if is_seeded else shards.shuffle(8)
    batches = shuffled.decode().to_tuple("npy").batched(BATCH)
    return ImageModel(), webdataset.WebLoader(batches, batch_size=None, num_workers=workers)


def augmented(workers):
    steps = [albumentations.HorizontalFlip(), albumentations.RandomBrightnessContrast(), albumentations.GaussNoise()]
    images = Images(albumentations.Compose(steps, seed=1))
    return ImageModel(), DataLoader(images, BATCH, shuffle=True, num_workers=workers)


def stateful_loader(workers):
    return ImageModel(), StatefulDataLoader(Images(), BATCH, shuffle=True, num_workers=workers)


def torchdata_nodes(workers):
    images = Images()
    order = nodes.SamplerWrapper(torch.utils.data.DistributedSampler(images, num_replicas=1, rank=0))
    batches = nodes.Batcher(nodes.ParallelMapper(order, images.__getitem__, num_workers=workers), BATCH)
    return ImageModel(), nodes.Loader(nodes.Mapper(batches, torch.stack))


def molecules(workers):
    smiles = ["C" * length + end for length in range(1, 13) for end in ("", "O", "N", "Cl")]
    points = [chemprop.data.MoleculeDatapoint.from_smi(each, np.array([len(each) / 10])) for each in smiles]
    load = partial(chemprop.data.build_dataloader, batch_size=BATCH, num_workers=workers)
    layers = chemprop.nn.BondMessagePassing(d_h=8, dropout=0.1), chemprop.nn.MeanAggregation()
    model = chemprop.models.MPNN(*layers, chemprop.nn.RegressionFFN(input_dim=8, hidden_dim=8), batch_norm=True)
    train, validation = chemprop.data.MoleculeDataset(points), chemprop.data.MoleculeDataset(points[:8])
    return model, load(train, seed=0), load(validation, shuffle=False)


def time_series(workers):
    time = np.tile(np.arange(28), 2)
    table = pd.DataFrame({"time": time, "series": np.repeat(["a", "b"], 28), "value": np.sin(np.arange(56.0))})
    windows = forecasting.TimeSeriesDataSet(
        table,
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=3,
        max_prediction_length=2,
        time_varying_unknown_reals=["value"],
    )
    last_windows = forecasting.TimeSeriesDataSet.from_dataset(windows, table, predict=True)
    model = forecasting.TemporalFusionTransformer.from_dataset(windows, hidden_size=4, hidden_continuous_size=2)
    options = {"batch_size": BATCH, "num_workers": workers}
    return model, windows.to_dataloader(True, **options), last_windows.to_dataloader(False, **options)


SETUPS = {
    "datasets": hugging_face,
    "datasets-streaming": hugging_face_stream,
    "datasets-stateful": partial(hugging_face_stream, loader=StatefulDataLoader, buffer=0, sets_epoch=False),
    "datasets-stateful-shuffled": partial(hugging_face_stream, loader=StatefulDataLoader),
    "litdata": lit_data,
    "webdataset": web_dataset,
    "webdataset-unseeded": partial(web_dataset, is_seeded=False),
    "albumentations": augmented,
    "torchdata": stateful_loader,
    "torchdata-nodes": torchdata_nodes,
    "chemprop": molecules,
    "forecasting": time_series,
}
