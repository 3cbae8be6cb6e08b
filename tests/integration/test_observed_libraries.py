"""Datasets that use real libraries in ways that threads cannot share."""

import contextlib
import io
import json
import logging
import os
import re
import warnings

import albumentations
import boto3
import cv2
import faker
import matplotlib
import networkx
import numpy as np
import pandas as pd
import pytest
import requests
import scipy.stats
import sklearn.utils
import torch
from PIL import Image, ImageDraw
from pycocotools.coco import COCO
from torchvision import transforms

from tests.isolation.patterns import COUNT, pause, reading
from tests.isolation.test_patterns import assert_as_in_a_process
from tests.isolation.tools import Meeting, forks, global_states, samples
from tests.support import plain

matplotlib.use("agg")


def coco_boxes(folder):
    def read(self, index):
        (annotation,) = self.coco.loadAnns(self.coco.getAnnIds(imgIds=index))
        annotation["bbox"][2] += annotation["bbox"][0]
        return torch.tensor(annotation["bbox"])

    rows = [{"id": n, "image_id": n, "bbox": [1, 2, n, 4], "iscrowd": 0} for n in range(600)]
    (folder / "a.json").write_text(json.dumps({"images": rows, "annotations": rows}))
    with contextlib.redirect_stdout(io.StringIO()):
        return reading(read, coco=COCO(str(folder / "a.json")))


def normalised_in_place(_):
    return reading(
        lambda self, index: self.transform(self.images[index]),
        images=torch.ones(COUNT, 1, 2, 2),
        transform=transforms.Compose([transforms.Normalize([0.5], [0.25], inplace=True)]),
    )


def drawn_on(_):
    def read(self, index):
        image = self.images[index]
        shade = image.getpixel((0, 0))
        ImageDraw.Draw(image).point((0, 0), shade + 1)
        return np.array(image)

    return reading(read, images=[Image.new("L", (2, 2), n) for n in range(COUNT)])


def thumbnails(_):
    def read(self, index):
        image = self.images[index]
        image.thumbnail((image.width // 2, image.height // 2))
        return np.array(image)

    return reading(read, images=[Image.new("L", (8, 8), n) for n in range(COUNT)])


def flipped_by_opencv(_):
    def read(self, index):
        image = self.images[index]
        return cv2.flip(image, 1, dst=image).copy()

    return reading(read, images=np.arange(4 * COUNT, dtype=np.uint8).reshape(COUNT, 2, 2))


def boxes_in_a_data_frame(_):
    def read(self, index):
        box = self.frame.iloc[index]["box"]
        box[2] += box[0]
        return torch.tensor(box)

    return reading(read, frame=pd.DataFrame({"box": [[1, 2, n, 4] for n in range(COUNT)]}))


def cell_set_in_a_data_frame(_):
    def read(self, index):
        self.frame.loc[index, "age"] = self.frame.loc[index, "age"] / 2
        return self.frame.loc[index, "age"]

    return reading(read, frame=pd.DataFrame({"age": np.arange(COUNT) * 8.0}))


def rows_of_a_data_frame(_):
    def read(self, index):
        row = self.frame.iloc[index]
        return torch.tensor(row[["a", "b"]].to_numpy(float)), self.frame["b"][index]

    return reading(read, frame=pd.DataFrame({"a": range(COUNT), "b": 0.5, "c": "text"}))


def tiles_of_lazy_images(_):
    def read(self, index):
        return np.array(self.images[index // 12].crop((index % 12, 0, index % 12 + 1, 1)))

    def lazy(shade):
        Image.new("L", (300, 300), shade).save(file := io.BytesIO(), "png")
        return Image.open(file)

    return reading(read, images=[[lazy(n)][0] for n in range(4)] + [None] * 300)


def edge_hidden_in_a_graph(_):
    def read(self, index):
        self.graph.remove_edge(index, index + 1)
        pause()
        edges = self.graph.number_of_edges()
        self.graph.add_edge(index, index + 1)
        return edges

    return reading(read, graph=networkx.path_graph(2000))


def node_added_to_each_graph(_):
    def read(self, index):
        graph = self.graphs[index]
        graph.add_edges_from([(len(graph), node) for node in list(graph)])
        return graph.number_of_edges()

    return reading(read, graphs=[networkx.path_graph(5) for _ in range(COUNT)])


def plotted(_):
    from matplotlib import pyplot

    def read(self, index):
        pyplot.figure(figsize=(0.1, 0.1), facecolor=str(index / COUNT))
        pause()
        pyplot.savefig(file := io.BytesIO(), format="rgba")
        pyplot.close()
        return file.getvalue()[0]

    return reading(read)


CASES = {
    coco_boxes: None,
    normalised_in_place: None,
    drawn_on: None,
    thumbnails: None,
    flipped_by_opencv: None,
    boxes_in_a_data_frame: None,
    cell_set_in_a_data_frame: None,
    rows_of_a_data_frame: None,
    edge_hidden_in_a_graph: None,
    node_added_to_each_graph: None,
    tiles_of_lazy_images: r"dataset.images\[0\].* is an open",
    plotted: r"pyplot.*libraries.py:\d+.*Figure",
}


@forks
@pytest.mark.parametrize("make", CASES, ids=lambda make: make.__name__)
def test_it_gives_what_a_worker_process_gives(make, tmp_path):
    assert_as_in_a_process(lambda: make(tmp_path), CASES[make])


FAKE = faker.Faker()
PIPELINE = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)])
GREY = np.full((4, 4, 3), 100, np.uint8)


def seeded_faker():
    fake = faker.Faker()
    fake.seed_instance(1)
    return reading(lambda self, _: self.fake.uuid4(), fake=fake)


def noise_from_opencv(self, index):
    return cv2.randn(np.zeros(2), 0, 1).tolist()


RANDOM = {
    "scipy": lambda: reading(lambda self, _: scipy.stats.truncnorm.rvs(-1, 1).item()),
    "frozen scipy": lambda: reading(lambda self, _: self.law.rvs(), law=scipy.stats.beta(2, 2)),
    "scikit-learn": lambda: reading(lambda self, _: sklearn.utils.shuffle(list(range(20)))),
    "faker": lambda: reading(lambda self, _: FAKE.uuid4()),
    "seeded faker": seeded_faker,
    "opencv": lambda: reading(noise_from_opencv),
}


@pytest.mark.parametrize("make", RANDOM.values(), ids=RANDOM)
def test_a_librarys_own_generator_follows_the_sample(make):
    dataset, before = make(), global_states()
    runs = [samples(dataset, num_workers=n, seed=0, batch_size=4) for n in (None, 0, 3)]
    assert plain(runs[0]) == plain(runs[1]) == plain(runs[2])
    assert len({str(each) for each in runs[0]}) == COUNT
    assert plain(samples(dataset, seed=1)) != plain(runs[0])
    assert global_states()[1][:2] == before[1][:2]


@pytest.mark.filterwarnings("ignore:.*serially:RuntimeWarning")
def test_a_faker_seeded_by_the_index_keeps_its_numbers():
    def read(self, index):
        self.fake.seed_instance(index)
        pause()
        return self.fake.name()

    expected = [reading(read, fake=faker.Faker())[index] for index in range(COUNT)]
    earlier = faker.Faker()
    for workers in (None, 3):
        assert samples(reading(read, fake=faker.Faker()), num_workers=workers) == expected
    assert samples(reading(read, fake=earlier)) == expected


def test_a_module_level_albumentations_pipeline_follows_the_sample():
    dataset = reading(lambda self, _: pause() or PIPELINE(image=GREY)["image"][0, 0, 0].item())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        runs = [samples(dataset, num_workers=n, seed=0, batch_size=4) for n in (None, 0, 3)]
    assert runs[0] == runs[1] == runs[2]
    assert len(set(runs[0])) > COUNT // 3
    assert all(re.search("PIPELINE.*serially", str(each.message)) for each in caught)


CLIENTS = {}


def test_clients_and_logging_stay_shared_and_parallel(caplog):
    def read(self, index):
        logging.getLogger("data").info("process %d reads %d", os.getpid(), index)
        url = CLIENTS["s3"].generate_presigned_url("get_object", {"Bucket": "b", "Key": "k"})
        self.session.prepare_request(requests.Request("GET", url))
        if index > 20:
            meet()
        return id(self.session)

    caplog.set_level(logging.INFO, "data")
    CLIENTS["s3"] = boto3.client("s3", endpoint_url="http://127.0.0.1:9")
    meet = Meeting()
    with requests.Session() as session:
        assert set(samples(reading(read, session=session), num_workers=3)) == {id(session)}
    assert len(caplog.records) == COUNT


def test_a_distribution_that_the_dataset_imports_by_itself():
    def read(self, _):
        from scipy.stats import truncnorm

        return truncnorm.rvs(-1, 1)

    runs = [samples(reading(read), seed=0, num_workers=workers) for workers in (1, 3)]
    assert runs[0] == runs[1] and len(set(runs[0])) == COUNT
