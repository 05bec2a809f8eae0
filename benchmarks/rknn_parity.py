"""Converts an exported encoder to .rknn, and compares Rockchip's simulator with `vlm embed`.

Run it where rknn-toolkit2 is installed. That needs an environment of its own, for its old NumPy and ONNX.
"""

import argparse
import sys

import cv2
import numpy as np
from rknn.api import RKNN


def check(code: int, step: str) -> None:
    if code != 0:
        sys.exit(f"rknn-toolkit2 failed to {step}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("onnx", help="from `vlm export`")
    parser.add_argument("rknn", help="the file to write")
    parser.add_argument("--image", required=True, help="already of the encoder's size")
    parser.add_argument("--embeddings", required=True, help="from `vlm embed`, for that image")
    parser.add_argument("--chip", default="rk3588")
    parser.add_argument("--mean", nargs=3, type=float, default=[0.5] * 3, help="on a 0 to 1 scale")
    parser.add_argument("--std", nargs=3, type=float, default=[0.5] * 3)
    given = parser.parse_args()

    toolkit = RKNN()
    mean, std = ([[255 * channel for channel in values]] for values in (given.mean, given.std))
    toolkit.config(target_platform=given.chip, mean_values=mean, std_values=std)
    check(toolkit.load_onnx(given.onnx), "load the encoder")
    check(toolkit.build(do_quantization=False), "convert it")
    check(toolkit.export_rknn(given.rknn), "write it")
    check(toolkit.init_runtime(), "start its simulator")
    pixels = cv2.cvtColor(cv2.imread(given.image), cv2.COLOR_BGR2RGB)
    outputs = toolkit.inference(inputs=[pixels[None]], data_format="nhwc")
    theirs = np.concatenate([output.squeeze() for output in outputs], axis=1)
    ours = np.load(given.embeddings)
    cosines = (ours * theirs).sum(1) / (np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1))
    error = np.linalg.norm(ours - theirs) / np.linalg.norm(ours)
    print(f"{ours.shape}: cosine mean {cosines.mean():.6f}, least {cosines.min():.6f}; relative error {error:.4f}")


if __name__ == "__main__":
    main()
