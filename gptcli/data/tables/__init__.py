"""One reader and one writer for tables, whichever file type holds them."""

from gptcli.data.tables.cells import cell_text, fold
from gptcli.data.tables.reader import open_table
from gptcli.data.tables.table import Row, Table
from gptcli.data.tables.writer import write_table

__all__ = ["Row", "Table", "cell_text", "fold", "open_table", "write_table"]
