"""Pooling and upsampling of images. Every kernel gathers, the backward ones too, so none needs atomics."""
