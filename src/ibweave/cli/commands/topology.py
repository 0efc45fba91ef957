"""`ibweave export`."""

import click

from ibweave.api.client import ApiClient
from ibweave.cli.api_options import pass_api_client


@click.command()
@pass_api_client
@click.argument("form", metavar="FORMAT", type=click.Choice(["ibnetdiscover", "slurm", "json", "dot"]))
def export(client: ApiClient, form: str) -> None:
    """Print the topology. FORMAT is ibnetdiscover, slurm (topology.conf), json or dot (Graphviz)."""
    click.echo(client.send_request("GET", f"/v1/export/{form}", {}), nl=False)
