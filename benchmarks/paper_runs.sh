#!/usr/bin/env bash
# The paper's experiments on the paper's own weights, with its settings. Run it again to go on where it stopped.
#
#     benchmarks/paper_runs.sh DATA [ROW...]
#
# A row is TASK-full, TASK-no-pretraining, TASK-no-auxiliary-loss or TASK-layers-K. TASK-sample trains on at most 2,000
# rows, and TASK-repeat-N is another run of TASK-full. As each row ends, it is kept in benchmarks/results, and a row that
# is there is skipped. The last row, `differences`, pairs each ablation with its TASK-full.
# It uses one thread, so start it once for each core, with other rows.
# GPTCLI names the command. One installed from a wheel is safe from edits to this checkout.
set -euo pipefail
shopt -s nullglob

data=$1
shift
here=$(dirname "$0")
gptcli=${GPTCLI:-gptcli}
model=${MODEL:-openai-community/openai-gpt}
results=${RESULTS:-$here/results}
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}

finetune() {
    local row=$1 task=${1%%-*} variant=${1#*-} flags=()
    case $variant in
        full | repeat-*) ;;
        sample) flags+=(--max-train-examples 2000) ;;
        no-pretraining) flags+=(--set pretrained=false) ;;
        no-auxiliary-loss) flags+=(--lm-coef 0) ;;
        layers-*) flags+=(--transfer-layers "${variant#layers-}") ;;
        *) echo "There is no row $row. The top of $0 lists them." >&2 && exit 2 ;;
    esac
    case $task in
        stsb | mrpc | sst2 | rte | race | story_cloze | scitail | snli) flags+=(--set also_score=test) ;;
        mnli) [ "$variant" = sample ] || flags+=(--set also_score=train) ;;  # for Figure 2
    esac
    "$gptcli" finetune --task "$task" --model "$model" --data "$data" --out "runs/paper/$row" "${flags[@]}"
    python3 "$here/kept_runs.py" keep "runs/paper/$row" "$results"
}

difference() {  # what TASK-full gains over this row: on test if it was scored, or else on dev
    local row=$1 full=${1%%-*}-full folder=runs/paper/restored split=dev
    [ ! -e "$results/$row.test.jsonl.gz" ] || split=test
    python3 "$here/kept_runs.py" restore "$folder/$row" "$results"
    python3 "$here/kept_runs.py" restore "$folder/$full" "$results"
    "$gptcli" compare "$folder/$row" "$folder/$full" --split $split --data "$data" --json >"$folder/$row.json"
    mv "$folder/$row.json" "$results/$row.difference.json"
}

differences() {
    local file row
    for file in "$results"/*-{no-pretraining,no-auxiliary-loss,layers-0}.dev.jsonl.gz; do
        row=$(basename "$file" .dev.jsonl.gz)
        if [ -e "$results/${row%%-*}-full.json" ] && [ ! -e "$results/$row.difference.json" ]; then
            difference "$row"
        fi
    done
}

rows=("$@")
if [ $# = 0 ]; then
    rows=({stsb,mrpc,mnli}-full mnli-layers-{0,2,4,6,8,10} {stsb,mrpc}-no-{pretraining,auxiliary-loss} sst2-full)
    rows+=({cola,rte}-{full,no-pretraining,no-auxiliary-loss} differences)
    rows+=(rte-repeat-1 {scitail,snli,mnli,qnli,qqp}-sample)
fi
for row in "${rows[@]}"; do
    if [ "$row" = differences ]; then
        differences
    elif [ ! -e "$results/$row.json" ]; then
        finetune "$row"
    fi
done
