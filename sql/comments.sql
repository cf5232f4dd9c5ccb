-- Every object of the extension has a comment, so this lists nothing.  Array and
-- row types come with another object, and are members only from PostgreSQL 17 on.
SELECT pg_describe_object(classid, objid, 0) AS without_comment
FROM pg_depend AS member
WHERE refclassid = 'pg_extension'::regclass
  AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'sharded_counter')
  AND deptype = 'e'
  AND NOT EXISTS (SELECT FROM pg_depend
                  WHERE (classid, objid, deptype) = (member.classid, member.objid, 'i'))
  AND NOT EXISTS (SELECT FROM pg_description
                  WHERE (classoid, objoid, objsubid) = (member.classid, member.objid, 0))
ORDER BY 1;
