#!/usr/bin/env bash
# Reproduce both papers, then draw every figure and table (docs/reproducing.md).
#
#   bash run_all.sh [--quick | --few-seeds] [--only NAME]... [--out DIR] [--jobs N] [--fast-matmul] [--slurm] [--dry-run]
#
#   --quick       a smoke run of everything, in minutes      --few-seeds    three seeds where ten are slow
#   --only        one of the experiments below               --out          where it all goes (default: runs/all)
#   --jobs        runs at once (default: one for each core)  --fast-matmul  train MADDPG in bfloat16
#   --slurm       submit job arrays                          --dry-run      list what is left to do, and stop
#
set -euo pipefail
unset extra

# Each experiment prints its runs, one a line: NAME SCRIPT FLAGS. A run that several of them print is made once.
experiments=(fig2 fig3 fig4 fig5 fig6 fig7 motivation baselines paper_recipe scalability tasks coordination kept heavy_loss navigation_loss)

# IA-MARL
fig2() { lossless pairs1; for p in 0.1 0.2 0.3 0.4; do for pre in pre0 "" pre10000; do ia pairs1 gain p$p $pre; done; done; }
fig3() { for world in pairs2 tag3 tag4 tag5; do lossless $world; for p in 0.1 0.2 0.3; do ia $world gain p$p pre10000; done; done; }
fig4() { lossless pairs1; for mask in "" nomask; do ia pairs1 gain p0.1 pre10000 $mask; ia pairs1 random p0.1 $mask; done; }
fig5() { for world in pairs1 pairs2; do lossless $world; for p in 0.1 0.2; do ia $world gain p$p pre10000; ia $world drop p$p; done; done; }
fig6() {
    lossless pairs1
    for p in 0.1 0.2; do for mask in "" nomask; do
        ia pairs1 gain p$p pre10000 $mask; ia pairs1 random p$p $mask; ia pairs1 token p$p $mask
    done; done
}
fig7() { for world in pairs1 tag3 tag4; do ia $world gain p0.1 pre10000; done; }

# InforMARL
short="--total-timesteps 200000 --eval-every 10000"
rmappo="--information global --gru"
motivation() {
    nav target3 rmappo informarl.py $rmappo $short
    nav target3 local informarl.py --information local --gru $short
    for k in 1 3 5; do nav target3 nearest$k informarl.py --information neighbourhood --neighbourhood-size $k --gru $short; done
}
baselines() {
    for world in target3 target7; do
        nav $world informarl_short informarl.py $short
        nav $world rmappo informarl.py $rmappo $short
        nav $world gpg_static baselines_onpolicy.py --algo gpg --static-graph $short
        for algo in gpg emp; do nav $world $algo baselines_onpolicy.py --algo $algo $short; done
        for algo in rmaddpg rmatd3 rvdn rqmix dgn_atoc; do nav $world $algo baselines_offpolicy.py --algo $algo $short; done
    done
}
paper_recipe() { nav target3 informarl_paper informarl.py --recipe paper --total-timesteps $paper_steps; }
scalability() { for n in 3 7 10; do nav target$n informarl informarl.py; test_with target${n}_informarl 3 7 10 15; done; }
tasks() {
    for task in coverage formation line; do
        nav ${task}3 informarl informarl.py; test_with ${task}3_informarl 3 7
        for n in 3 7; do nav $task$n rmappo informarl.py $rmappo; done
    done
}

# Beyond the papers
coordination() {
    for task in coverage formation line; do
        nav ${task}5 informarl informarl.py --total-timesteps 400000; test_with ${task}5_informarl 3 4 5 6 7
    done
}
kept() {
    ia pairs1 maddpg
    for method in token random mean; do sweep $method "" 0.2; sweep $method every100 0.2; done  # each goes on until it breaks
    sweep gain "" 0.1 0.2 0.3 0.4; sweep gain every100 0.2 0.4 0.6
    sweep drop "" 0.1 0.2 0.4; sweep drop every100 0.4 0.6 0.7
    sweep interpolate "" 0.4; sweep interpolate every100 0.4 0.6 0.7 0.8
    sweep residual "" 0.4 0.7; sweep residual every100 0.2 0.4 0.6 0.7 0.8 0.9
}
heavy_loss() {
    # `drop` keeps so few steps that it might never reach its first update. These counts put that near the others'.
    heavy pairs1 0.8 41
    heavy pairs1 0.9 10
    heavy pairs2 0.7 1
    heavy pairs3 0.5 1
    ia pairs1 heavy gain p0.4
}
navigation_loss() {
    nav target7 informarl informarl.py
    nav target7 informarl_masked_p0.4 informarl.py --p-missing 0.4
    nav target7 informarl_residual_p0.4 informarl.py --p-missing 0.4 --imputer residual
    nav target7 informarl_drop_p0.4 informarl.py --p-missing 0.4 --update-rule drop
    for algo in rvdn rqmix; do
        nav target3 $algo baselines_offpolicy.py --algo $algo $short
        nav target3 ${algo}_interpolate_p0.4 baselines_offpolicy.py --algo $algo $short --p-missing 0.4
        nav target3 ${algo}_drop_p0.4 baselines_offpolicy.py --algo $algo $short --p-missing 0.4 --update-rule drop
    done
}

# The helpers that print those lines
lossless() { ia "$1" maddpg; ia "$1" ddpg; }
sweep() { for p in "${@:3}"; do ia pairs1 "$1" "p$p" $2; done; }  # METHOD SCHEDULE P...
heavy() {  # WORLD P LEARNING_STARTS_OF_DROP
    ia "$1" heavy maddpg
    ia "$1" heavy residual "p$2"
    ia "$1" heavy interpolate "p$2"
    extra="--learning-starts $3" ia "$1" heavy drop "p$2"
}
ia() {  # WORLD WORD...: the words, joined by _, are the run's name, and each stands for some flags
    local world=$1 seeds=$other_seeds steps=600000 flags word
    if [[ $world == pairs1 || $2 == heavy ]]; then seeds=$main_seeds; fi
    if [[ $2 == heavy && $3 =~ drop|interpolate ]]; then seeds=$other_seeds; fi
    case $world in
        pairs*) flags="--num-pairs ${world#pairs}" ;;
        tag*) flags="--env-id tag --num-predators ${world#tag} --batch-size 1024 --update-every 100" ;;
    esac
    if [[ $world == tag* && $2 != fixed* ]]; then  # both sides learn, so each is scored against fixed opponents
        ia "$world" fixedpredators
        ia "$world" fixedprey
        flags+=" --against ${world}_fixedpredators/policy.pt ${world}_fixedprey/policy.pt --eval-every 50000"
        steps=$((300000 * (${world#tag} - 1)))  # more predators take longer to level off
    fi
    flags+=" --num-seeds $seeds --total-timesteps $steps"
    for word in "${@:2}"; do case $word in
        maddpg | heavy) ;;
        ddpg) flags+=" --critic local" ;;
        fixedpredators) flags+=" --seed 1000" ;;
        fixedprey) flags+=" --seed 1000 --critic local" ;;
        drop) flags+=" --update-rule drop" ;;
        nomask) flags+=" --update-rule all" ;;
        gain) flags+=" --imputer gain"  # the paper's figures give it 4,000 episodes of pre-training, unless pre* follows
            if [[ $2 != heavy && $* != *\ pre* ]]; then flags+=" --pretrain-episodes 4000"; fi ;;
        pre*) flags+=" --pretrain-episodes ${word#pre}" ;;
        p0*) flags+=" --p-missing ${word#p}" ;;
        every*) flags+=" --update-every ${word#every}" ;;
        *) flags+=" --imputer $word" ;;
    esac; done
    echo "$(IFS=_; echo "$*") ia_marl.py $flags ${extra-} $precision $tiny_ia"
}
nav() {  # WORLD NAME COMMAND, where a world such as target7 is a task and a number of agents
    local task=${1%%[0-9]*} agents=${1##*[a-z]}
    echo "$1_$2 ${*:3} --env-id $task --num-agents $agents --num-seeds $nav_seeds $tiny_nav"
}
test_with() {  # RUN AGENTS...
    for agents in "${@:2}"; do echo "$1/tested$agents play.py $1/policy.pt --num-agents $agents $tiny_play"; done
}

# The options
fail() { echo "Error: $*" >&2; exit 2; }
protocol=full main_seeds=10 other_seeds=10 nav_seeds=5 paper_steps=2000000
precision="" tiny_ia="" tiny_nav="" tiny_play="" only=() options=()
while (($#)); do
    case $1 in
        --*=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
        --only | --out | --jobs) [[ ${2-} == *[^\ ,]* && $2 != --* ]] || fail "$1 needs a value."
            if [[ $1 == --only ]]; then IFS=", " read -ra names <<<"$2"; only+=("${names[@]}"); else options+=("$1=$2"); fi
            shift ;;
        --quick) protocol=quick ;;
        --few-seeds) [[ $protocol == quick ]] || protocol=few-seeds other_seeds=3 nav_seeds=3 paper_steps=800000 ;;
        --fast-matmul) precision=$1 ;;
        --slurm | --dry-run) options+=("$1") ;;
        -h | --help) sed -n '2,10s/^# \{0,1\}//p' "$0"; echo "Experiments: ${experiments[*]}"; exit ;;
        *) fail "there is no option $1. See bash run_all.sh --help." ;;
    esac
    shift
done
if [[ $protocol == quick ]]; then  # where a flag comes twice, the later one holds
    main_seeds=2 other_seeds=2 nav_seeds=2 tiny_play="--episodes 10"
    tiny_ia="--total-timesteps 2000 --eval-every 500 --eval-episodes 10 --pretrain-episodes 20 --batch-size 64"
    tiny_ia+=" --learning-starts 0 --update-every 100"
    tiny_nav="--total-timesteps 1600 --eval-every 400 --eval-episodes 10 --num-envs 16"
fi
((${#only[@]})) || only=("${experiments[@]}")
for name in "${only[@]}"; do
    [[ " ${experiments[*]} " == *" $name "* ]] || fail "there is no experiment '$name'. Choose from: ${experiments[*]}."
done

# reproduce/jobs.py gets the chosen runs, an empty line, and all runs. -P keeps it from importing from the current folder.
runs=$(
    for name in "${only[@]}"; do "$name"; done
    echo
    for name in "${experiments[@]}"; do "$name"; done
)
project=$(CDPATH= cd -- "$(dirname "$0")" && pwd)
export OMP_NUM_THREADS=1 PYTHONPATH="$project${PYTHONPATH:+:$PYTHONPATH}"
exec "${PYTHON:-python}" -P -m reproduce.jobs --protocol $protocol ${options[@]+"${options[@]}"} <<<"$runs"
