"""The coding domain."""
