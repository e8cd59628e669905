"""Convolutions that run as several smaller ones."""
