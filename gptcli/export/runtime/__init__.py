"""The programs that an ONNX export carries. They are copied as they are, so they import neither gptcli nor torch."""
