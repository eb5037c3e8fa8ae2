# gptcli ablate all
format_version: 1
description: Every table and figure of the paper
include: [table2, table3, table4, table5, figure2-left, figure2-right]
