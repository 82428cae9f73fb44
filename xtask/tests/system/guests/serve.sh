# Answers one HTTP request, with the file beside this script that is named after its path.
read -r _ path _
while read -r header && [ ${#header} -gt 1 ]; do :; done
page=${0%/*}/$(printf %s "$path" | tr / _)
if [ -f "$page" ]; then
    printf 'HTTP/1.0 200 OK\r\nContent-Length: %s\r\n\r\n' "$(wc -c <"$page")"
    cat "$page"
else
    printf 'HTTP/1.0 404 Not Found\r\nContent-Length: 0\r\n\r\n'
fi
