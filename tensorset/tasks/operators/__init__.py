"""Operators: functions from tensors, and hashable keyword parameters, to one tensor.

Where TVM has the operator, its stages and their operands come in TVM's order. That order fixes
the stage ids that recorded schedules refer to, and the task ids that join our records to TenSet's.
"""
