"""The headings under which --help lists the flags of tokenize and pack."""

import click

Headings = dict[str, str]  # the names of the options under each, with spaces between them

_WHERE_IT_RUNS = (
    "workers executor ray_address slurm_partition slurm_account slurm_time slurm_mem slurm_cpus slurm_concurrency "
    "slurm_array_size slurm_option detach"
)
TOKENIZE = {
    "Output": "out append overwrite dry_run config",
    "Tokenizer": "tokenizer eos bos eos_token bos_token special_tokens engine trust_remote_code",
    "Reading the input": "kind text_field ids_field format encoding separator on_error max_errors",
    "Hub datasets": "subset split revision download",
    "Choosing documents": "where dedup skip_docs max_docs max_tokens",
    "Shards and validation": "shard_tokens min_shard_tokens shuffle seed val_tokens val_from val_input",
    "Chat": "chat_template train_on per_turn messages_field prompt_field completion_field context_field",
    "Multiple choice": "question_field choices_field answer_field answer_as subject_field",
    "Where it runs": _WHERE_IT_RUNS,
}
PACK = {
    "Output": "out append overwrite dry_run config shard_tokens",
    "Rows": "seq_len strategy overlong pad_token seed exclude",
    "Where it runs": _WHERE_IT_RUNS,
}


class HeadedCommand(click.Command):
    """Flags that no heading names come last."""

    headings: Headings

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = (parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option))
        rows = {flag.name: row for flag in flags if (row := flag.get_help_record(ctx))}
        for heading, names in self.headings.items():
            with formatter.section(heading):
                formatter.write_dl([rows.pop(name) for name in names.split()])
        with formatter.section("Other options" if self.headings else "Options"):
            formatter.write_dl(list(rows.values()))
