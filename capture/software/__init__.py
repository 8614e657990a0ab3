"""The software backend: PT packets made from a program's real control flow, under ptrace.

tracing/ ──> stepper ──────┐
   └───────> translator/ ──┴─> log ──> output/ (encoder thread) ──> perf.data
"""
