"""The `gpudoctor` command."""
