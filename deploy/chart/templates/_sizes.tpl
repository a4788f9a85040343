{{/* The bytes in a size, read as kvtier reads it, but for a share. Takes the value's name and the value. */}}
{{- define "kvtier.bytes" -}}
{{- $name := first . -}}
{{- $text := include "kvtier.text" (last .) | trim -}}
{{- $number := regexFind `^([0-9]+\.?[0-9]*|\.[0-9]+)` $text -}}
{{- $unit := trimPrefix $number $text | trim -}}
{{- if has $text (list "" "null") -}}
  {{- fail (printf "%s is not set: give a size, like 50GB" $name) -}}
{{- else if hasSuffix "%" $text -}}
  {{- fail (printf "%s is %q, but the chart takes no share, as it works out the pod's memory from its sizes: give one, like 50GB" $name $text) -}}
{{- else if not (and $number (regexMatch `^(?i)([kmgtp]i?)?b?$` $unit)) -}}
  {{- fail (printf "%s is %q, which is not a size: write a number without a comma and a unit, like 50GB or 0.5TiB" $name $text) -}}
{{- else if regexMatch `^[A-Z].*b$` $unit -}}
  {{- fail (printf "%s is %q, where b may mean bits: write %sB" $name $text (trimSuffix "b" $text)) -}}
{{- else if and (not $unit) (lt (float64 $number) 1e6) -}}
  {{- fail (printf "%s is %s, without a unit: add one, like %sGB" $name $text $text) -}}
{{- end -}}
{{- $bytes := float64 $number -}}
{{- $base := ternary 1024 1000 (contains "i" (lower $unit)) -}}
{{- $power := get (dict "k" 1 "m" 2 "g" 3 "t" 4 "p" 5) (lower $unit | trunc 1) | default 0 -}}
{{- range until $power }}{{ $bytes = mulf $bytes $base }}{{ end -}}
{{- if or (lt $bytes 4096.0) (gt $bytes 4e18) -}}
  {{- fail (printf "%s is %q, which is too small or too large: check the unit" $name $text) -}}
{{- end -}}
{{- int64 $bytes -}}
{{- end }}

{{/* The server's memory. docs/kubernetes.md has the same sum. */}}
{{- define "kvtier.serverMemory" -}}
{{- $server := .Values.server -}}
{{- $remote := .Values.remote -}}
{{- $ram := include "kvtier.bytes" (list "server.ram" $server.ram) | int64 -}}
{{- $mapped := $ram -}}
{{- with $remote.lend }}{{ $mapped = include "kvtier.bytes" (list "remote.lend" .) | add $mapped }}{{ end -}}
{{- $indexed := $ram -}}
{{- with $server.diskSize }}{{ $indexed = include "kvtier.bytes" (list "server.diskSize" .) | add $indexed }}{{ end -}}
{{- /* For each page of 4 KiB the kernel charges 9 bytes, and 8 in each of up to two processes. */ -}}
{{- $pageTables := div $mapped 1000 | mul 7 -}}
{{- /* 500 bytes for each chunk, if chunks are as small as 1 MB. */ -}}
{{- $index := div $indexed 2000 -}}
{{- $client := 0 -}}
{{- if or $remote.url $remote.urlSecret.name $remote.volume }}{{ $client = 300000000 }}{{ end -}}
{{- $headroom := include "kvtier.bytes" (list "server.headroom" $server.headroom) -}}
{{- div (add $mapped $pageTables $index $client $headroom 1048575) 1048576 }}Mi
{{- end }}
