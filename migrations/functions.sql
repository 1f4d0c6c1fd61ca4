-- The functions and views, each after those that it binds to.
{{functions/validation}}
{{functions/routing}}
{{functions/writing}}
{{functions/reading}}
{{functions/leases}}
{{functions/parking}}
{{functions/layout}}
{{functions/install}}
{{functions/repair}}
{{functions/retention}}
{{functions/repartition}}
{{functions/operating}}
{{functions/privileges}}
