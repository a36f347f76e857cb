# shellcheck shell=bash
# Export a job's credentials, and keep their values out of what its script prints. $sealed holds them, in hex.
unseal() {
    local LC_ALL=C key=${SLURM_BATCHYARD_KEY-} text='' byte entry line i values=() names=()
    for ((i = 0; ${#key} == ${#1} && i < ${#1}; i += 2)); do
        printf -v byte '\\x%02x' $((16#${1:i:2} ^ 16#${key:i:2}))
        text+=$byte
    done
    {
        if ! IFS= read -rd '' entry || [[ $entry != sealed ]]; then
            echo "The job goes on without its secrets, as \$SLURM_BATCHYARD_KEY did not reach it." >&2
            return 0
        fi
        while IFS= read -rd '' entry; do
            [[ ! $entry =~ ^[A-Za-z_][A-Za-z0-9_]*= ]] || export "${entry?}"
            while IFS= read -r line; do
                ((${#line} < 8)) || values+=("$line") names+=("\$${entry%%=*}")
            done < <(printf '%s\n' "${entry#*=}")
        done
    } < <(printf %b "$text")
    ((${#values[@]})) || return 0
    values+=("$key") names+=("\$SLURM_BATCHYARD_KEY")
    # The filter is an orphan, so that a `wait` in the site's setup does not wait for it. It ends with the pipe.
    exec > >(
        trap '' HUP INT TERM USR1 USR2
        while IFS= read -r line || [[ $line ]]; do
            for i in "${!values[@]}"; do line=${line//"${values[i]}"/${names[i]}}; done
            printf '%s\n' "$line"
        done <&0 &
    ) 2>&1
    # Slurm kills the filter as soon as the script ends, and a failed setup's last words say why.
    trap 'sleep 0.5' EXIT
}
unseal "${sealed-}"
unset -v sealed
unset -f unseal
