"""Prints the credentials that botocore finds, in the form of AWS's `credential_process`. TensorStore runs this file."""

import datetime
import json

# botocore renews credentials at the latest ten minutes before they expire, so those that it gives last this long.
_LIFETIME = datetime.timedelta(minutes=10)


def main() -> None:
    import botocore.session

    found = botocore.session.Session().get_credentials().get_frozen_credentials()
    fields = {"Version": 1, "AccessKeyId": found.access_key, "SecretAccessKey": found.secret_key}
    if found.token:
        end = datetime.datetime.now(datetime.UTC) + _LIFETIME
        fields |= {"SessionToken": found.token, "Expiration": end.strftime("%Y-%m-%dT%H:%M:%SZ")}
    print(json.dumps(fields))


if __name__ == "__main__":
    main()
