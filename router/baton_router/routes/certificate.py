"""The TLS certificate of the client port."""

import ssl

from baton_core.errors import InputError
from baton_core.pool.routing import RouterSettings


class Certificate:
    def __init__(self) -> None:
        self.context: ssl.SSLContext | None = None

    def load(self, settings: RouterSettings) -> None:
        """Loading into the same context again gives new connections a renewed certificate."""
        if not (settings.tls_cert_file and settings.tls_key_file):
            return
        try:
            # A failed load spoils a context, so a spare one tries first.
            spare = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            spare.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
            self.context = self.context or spare
            self.context.load_cert_chain(settings.tls_cert_file, settings.tls_key_file, password="")
        except OSError as error:
            raise InputError(f"tlsCertFile and tlsKeyFile: cannot load the certificate: {error}") from None
